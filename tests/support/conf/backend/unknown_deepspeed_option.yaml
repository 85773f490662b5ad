extends: deepspeed
options: {gradient_cliping: 1}
