#include "common/backend.h"

namespace cuda_tools::CT_BACKEND {

#define CT_ENTRY(name, ...) name,
extern const Backend backend = {CT_OPERATIONS(CT_ENTRY)};

}  // namespace cuda_tools::CT_BACKEND
