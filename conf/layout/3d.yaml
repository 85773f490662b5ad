description: Tensor, pipeline and data parallelism at once
tp: 2
pp: 2
dp: 2
