// The ops and steps that have only a header. They are compiled here, so that their accesses are traced too.
#include "decoder/embeddings.h"
#include "decoder/multiplies.h"
#include "ops/linear.h"
#include "ops/mlp.h"

namespace intelgemm {

// Making an object has the compiler emit its virtual functions.
template <class... Kinds>
void copy_each(const Kinds&... each) {
  (new Kinds(each), ...);
}

template void copy_each(const TokenEmbedding&, const RotaryEmbedding&, const OpStep&, const OutputHead&,
                        const Headwise&, const Linear&, const GatedMlp&);

}  // namespace intelgemm
