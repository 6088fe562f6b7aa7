braise_library(job PCH core
  SOURCES architecture.cpp job.cpp resume.cpp schedule.cpp tensors.cpp
  USES braise_base)
