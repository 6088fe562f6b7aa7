# The servers and clients that the launch and storage tests run against. scripts/test installs them.
channels:
  - conda-forge
  - nodefaults
dependencies:
  - kubernetes-server=1.34
  - kubernetes-client=1.34
  - kubernetes-node=1.34
  - coredns
  - etcd
  - moto=5
  - flask
  - flask-cors
  - awscli=2
  - seaweedfs
  - mlflow=3
