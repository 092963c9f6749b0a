train: true
data: data
batch_size: 2
num_layers: 1
steps_per_eval: 2
steps_per_report: 2
memory_budget: 1GB
lora_parameters: {rank: 2, scale: 4, dropout: 0, keys: [self_attn.q_proj, mlp.up_proj]}
learning_rate: 1e-2
iters: 4
