braise_library(hub PCH core SOURCES hub.cpp USES braise_base)
