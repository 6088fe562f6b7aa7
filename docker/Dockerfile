# Braise for CPUs. From the root of the checkout: docker build -f docker/Dockerfile -t braise .
FROM ubuntu:24.04 AS build
RUN apt-get update && apt-get install -y --no-install-recommends ca-certificates curl
COPY . /source
RUN BRAISE_CUDA=0 /source/scripts/package /tmp/braise.tar && \
    mkdir /opt/braise && tar -xf /tmp/braise.tar -C /opt/braise --strip-components 1

FROM ubuntu:24.04
# Python is only for users' reward files.
RUN apt-get update && apt-get install -y --no-install-recommends ca-certificates python3 && rm -rf /var/lib/apt/lists/*
COPY --from=build /opt/braise /opt/braise
ENV PATH=/opt/braise/bin:$PATH
# SageMaker adds the word `train`. In this form no shell stands between Braise and the signal to save and stop.
ENTRYPOINT ["braise"]
