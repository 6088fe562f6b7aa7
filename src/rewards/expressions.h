// Compares mathematical expressions by their values.
#pragma once

#include <string_view>

namespace braise {

// Whether two expressions in LaTeX, without spaces, agree to rounding wherever they are tried. They may have
// arithmetic, powers, roots, fractions, pi and two unknowns. Anything else, and anything of more than 200
// characters, is equal to nothing.
bool have_equal_values(std::string_view first, std::string_view second);

}  // namespace braise
