// Why the last call into the shim failed.
#pragma once

#ifdef __cplusplus
extern "C" {
#endif

// The message of this thread's last failure, or an empty string. Reading it clears it; it is valid until the next read.
const char * sublet_last_error(void);

// Stops llama.cpp's `common` library from printing. Its messages quote prompts and replies.
void sublet_silence_common_log(void);

#ifdef __cplusplus
}
#endif
