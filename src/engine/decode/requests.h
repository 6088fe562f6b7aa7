// The requests that an engine answers, as docs/engine.md describes them.
#pragma once

#include <istream>

#include "engine/model/model.h"

namespace braise {

// The first rank's next line, on all ranks. Null once the stream has ended.
Json next_request(const Mesh& mesh, std::istream& requests);

// Answers one request a line, until the stream ends or a request has `done`, whose value is returned. All
// ranks call it together, and only the first reads.
Json serve_requests(Model& model, std::istream& requests);

}  // namespace braise
