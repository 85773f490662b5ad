description: megatron with Muon on whole matrices and in fp32, where a small fault shows
extends: megatron_muon
options: {muon_tp_mode: duplicated, muon_fp32_matmul_prec: highest}
