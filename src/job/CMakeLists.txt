braise_library(job PCH core
  SOURCES architecture.cpp check.cpp flops.cpp job.cpp layout.cpp resume.cpp rotary.cpp schedule.cpp tensors.cpp
  USES braise_base)
