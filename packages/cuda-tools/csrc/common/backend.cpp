#include "common/backend.h"

namespace cuda_tools::CT_BACKEND {

#define CT_ENTRY(name, ...) name,
#ifdef CT_CPU_LEVEL
#define CT_CPU_ENTRY CT_ENTRY
#else
#define CT_CPU_ENTRY(...) nullptr,
#endif
extern const Backend backend = {CT_OPERATIONS(CT_ENTRY) CT_CPU_OPERATIONS(CT_CPU_ENTRY)};

}  // namespace cuda_tools::CT_BACKEND
