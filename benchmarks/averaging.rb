# frozen_string_literal: true

# One rank that times the gem's average_gradients. Arguments: the leaves as JSON, and the rounds.
require "json"
require "mlx"

GC.disable # The gem is not safe under the collector.
mx = MLX::Core
group = mx.init
tree = JSON.parse(ARGV[0]).map { |size, dtype| mx.full([size], group.rank + 1, mx.public_send(dtype)) }
mx.eval(*tree)

averaged = nil
times = Array.new(Integer(ARGV[1]) + 1) do
  mx.eval(mx.all_sum(mx.array([0])))
  began = Process.clock_gettime(Process::CLOCK_MONOTONIC, :float_millisecond)
  averaged = MLX::NN::Utils.average_gradients(tree)
  mx.eval(*averaged)
  Process.clock_gettime(Process::CLOCK_MONOTONIC, :float_millisecond) - began
end
puts JSON.generate(times: times.drop(1), means: averaged.map { |x| x.astype(mx.float32).mean.item })
