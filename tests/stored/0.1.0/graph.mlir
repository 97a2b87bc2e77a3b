graph(
  %x: tensor<token x hidden:32 x model>,
  %router: tensor<choice:2 x hidden:32 x f32>,
  %selection_bias: tensor<choice:2 x f32>,
  %gate: tensor<expert:2 x inner:32 x hidden:32 x int4>,
  %gate_scale: tensor<expert:2 x inner:32 x hidden_by32:1 x f32>,
  %up: tensor<expert:2 x inner:32 x hidden:32 x int4>,
  %up_scale: tensor<expert:2 x inner:32 x hidden_by32:1 x f32>,
  %down: tensor<expert:2 x hidden:32 x inner:32 x int4>,
  %down_scale: tensor<expert:2 x hidden:32 x inner_by32:1 x f32>,
  %shared_gate_proj: tensor<shared_inner:32 x hidden:32 x fp8>,
  %shared_gate_proj_scale: tensor<shared_inner_by128:1 x hidden_by128:1 x f32>,
  %shared_up: tensor<shared_inner:32 x hidden:32 x fp8>,
  %shared_up_scale: tensor<shared_inner_by128:1 x hidden_by128:1 x f32>,
  %shared_down: tensor<hidden:32 x shared_inner:32 x fp8>,
  %shared_down_scale: tensor<hidden_by128:1 x shared_inner_by128:1 x f32>,
) {
  %product = router(%x, %router) : tensor<token x choice:2 x f32>
  %scores = map(%product) { sigmoid(%product) } : tensor<token x choice:2 x f32>
  %keys = map(%scores, %selection_bias) { %scores + %selection_bias } : tensor<token x choice:2 x f32>
  %chosen = top_k(%keys) {k = 1} : tensor<token x slot:1 x index>
  %order = sort(%chosen) {experts = 2} : tensor<row x order>
  %rows = permute(%x, %order) : tensor<row x hidden:32 x model>
  %gate_weight = decode(%gate, %gate_scale) : tensor<expert:2 x inner:32 x hidden:32 x model>
  %gate_out = grouped_gemm(%rows, %gate_weight, %order) : tensor<row x inner:32 x f32>
  %up_weight = decode(%up, %up_scale) : tensor<expert:2 x inner:32 x hidden:32 x model>
  %up_out = grouped_gemm(%rows, %up_weight, %order) : tensor<row x inner:32 x f32>
  %act = map(%gate_out, %up_out) { %gate_out * sigmoid(%gate_out) * %up_out } : tensor<row x inner:32 x model>
  %down_weight = decode(%down, %down_scale) : tensor<expert:2 x hidden:32 x inner:32 x model>
  %down_out = grouped_gemm(%act, %down_weight, %order) : tensor<row x hidden:32 x f32>
  %out = map(%down_out) { %down_out } : tensor<row x hidden:32 x model>
  %raw = take(%scores, %chosen) {dim = "choice"} : tensor<token x slot:1 x f32>
  %share = map(%raw) { where(3.3554432e-13 < %raw, 1.0, %raw / (%raw + 1e-20)) } : tensor<token x slot:1 x f32>
  %gates = map(%share) { %share } : tensor<token x slot:1 x f32>
  %routed = combine(%out, %order, %gates) : tensor<token x hidden:32 x f32>
  %x_codes = quantize(%x) {group = 128} : tensor<token x hidden:32 x f32>
  %shared_gate_proj_weight = decode(%shared_gate_proj, %shared_gate_proj_scale) : tensor<shared_inner:32 x hidden:32 x model>
  %shared_gate_proj_out = linear(%x_codes, %shared_gate_proj_weight) : tensor<token x shared_inner:32 x f32>
  %shared_up_weight = decode(%shared_up, %shared_up_scale) : tensor<shared_inner:32 x hidden:32 x model>
  %shared_up_out = linear(%x_codes, %shared_up_weight) : tensor<token x shared_inner:32 x f32>
  %shared_act = map(%shared_gate_proj_out, %shared_up_out) {
    %0 = %shared_gate_proj_out * sigmoid(%shared_gate_proj_out) * %shared_up_out
    yield %0
  } : tensor<token x shared_inner:32 x f32>
  %shared_act_codes = quantize(%shared_act) {group = 128} : tensor<token x shared_inner:32 x f32>
  %shared_down_weight = decode(%shared_down, %shared_down_scale) : tensor<hidden:32 x shared_inner:32 x model>
  %shared_down_out = linear(%shared_act_codes, %shared_down_weight) : tensor<token x hidden:32 x f32>
  %shared_out = map(%shared_down_out) { %shared_down_out } : tensor<token x hidden:32 x model>
  %y = map(%routed, %shared_out) { %routed + %shared_out } : tensor<token x hidden:32 x model>
  return %y
}
