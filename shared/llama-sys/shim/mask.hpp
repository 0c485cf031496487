// The attention mask of a prompt's pass. llama.cpp compares each row with each other one, while the GPU waits. But a
// row sees what the row before it saw, and itself. Using that saves 10 to 25 ms in a pass of 2,048 rows.
#pragma once

#include "llama-context.h"
#include "llama-graph.h"

namespace sublet {

// As `input.set_input(&ubatch)`.
void fill_input(llm_graph_input_i & input, const llama_context & context, const llama_ubatch & ubatch);

}  // namespace sublet
