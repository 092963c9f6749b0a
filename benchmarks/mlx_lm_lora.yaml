# Train as mlx_lm.lora does, and do not merge the adapters afterwards.
lora_parameters: {rank: 8, scale: 20.0, dropout: 0.0}
fuse: false
