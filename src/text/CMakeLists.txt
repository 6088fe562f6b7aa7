braise_library(text PCH core SOURCES text_model.cpp USES braise_base)
