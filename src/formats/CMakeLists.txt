braise_library(formats PCH core
  SOURCES token_shards.cpp
  USES braise_job)
