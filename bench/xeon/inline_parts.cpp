// The op that has only a header. All its functions are compiled here, so that they are traced too.
#include "ops/linear.h"
