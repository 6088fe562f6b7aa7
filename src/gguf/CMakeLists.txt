# Only ggml's base library is linked, which loads no back end.
find_library(BRAISE_GGML_LIBRARY ggml-base REQUIRED)
braise_folder(gguf PCH core USES braise_formats braise_text ${BRAISE_GGML_LIBRARY})
