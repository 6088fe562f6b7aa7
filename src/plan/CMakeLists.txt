braise_library(plan PCH core
  SOURCES holdings.cpp machine.cpp memory.cpp miniature.cpp recompute.cpp search.cpp speed.cpp
  USES braise_job)
