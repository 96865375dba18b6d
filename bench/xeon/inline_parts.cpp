// The parts that have only a header. All their functions are compiled here, so that they are traced too.
#include "decoder/embeddings.h"
#include "decoder/experts.h"
#include "decoder/indexer.h"
#include "decoder/multiplies.h"
#include "decoder/network.h"
#include "ops/layer.h"
#include "ops/linear.h"
