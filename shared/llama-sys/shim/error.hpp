// Keeps exceptions on this side of the C interface.
#pragma once

#include <exception>
#include <string>

namespace sublet {

void set_last_error(const char * message) noexcept;

// The result of `body`, or `failure` if it throws.
template <typename Result, typename Body>
auto guard(Result failure, Body && body) noexcept -> decltype(body()) {
    try {
        return body();
    } catch (const std::exception & error) {
        set_last_error(error.what());
    } catch (...) {
        set_last_error("unknown exception");
    }
    return failure;
}

}  // namespace sublet
