find_package(CURL REQUIRED)
find_package(OpenSSL REQUIRED)
braise_folder(hub PCH core USES braise_formats CURL::libcurl OpenSSL::Crypto)
