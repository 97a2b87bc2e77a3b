// Experts that work in a narrow latent space, between two dense projections.
graph(
  %x: tensor<token x hidden:64 x model>,
  %router: tensor<choice:6 x hidden:64 x f32>,
  %narrow: tensor<latent:32 x hidden:64 x model>,
  %gate: tensor<expert:6 x inner:48 x latent:32 x model>,
  %up: tensor<expert:6 x inner:48 x latent:32 x model>,
  %down: tensor<expert:6 x latent:32 x inner:48 x model>,
  %widen: tensor<hidden:64 x latent:32 x model>,
) {
  %logits = router(%x, %router)
  %ids = top_k(%logits) {k = 2} : tensor<token x slot:2 x index>
  %picked = take(%logits, %ids) {dim = "choice"}
  %gates = map(%picked) { 2 * sigmoid(%picked) }

  %product = linear(%x, %narrow)
  %latent = map(%product) { %product } : model
  %order = sort(%ids) {experts = 6}
  %rows = permute(%latent, %order)
  %g = grouped_gemm(%rows, %gate, %order)
  %u = grouped_gemm(%rows, %up, %order)
  %act = map(%g, %u) {
    %soft = 4 * tanh(%u / 4)  // a smooth cap
    yield silu(%g) * %soft
  } : model
  %out = grouped_gemm(%act, %down, %order)
  %sum = combine(%out, %order, %gates)
  %mixed = map(%sum) { %sum } : model

  %wide = linear(%mixed, %widen)
  %y = map(%wide, %x) { %x + %wide } : model
  return %y
}
