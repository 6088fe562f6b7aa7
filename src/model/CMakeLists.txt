braise_library(probe PCH aten SOURCES probe.cpp USES torch braise_base)
