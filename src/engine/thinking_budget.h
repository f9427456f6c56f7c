#pragma once

#include "tokenmill/request.h"

namespace tokenmill {

// Makes the request's thinking budget, if it has one, the last act of its logits processor.
void enforce_thinking_budget(Request& request);

}  // namespace tokenmill
