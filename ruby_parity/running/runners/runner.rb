# frozen_string_literal: true

# Executes cases with the real gem. runner.py is its twin.

GC.disable # The gem crashes, or gives wrong gradients, when the collector runs.
Process.setrlimit(:CORE, 0) # A case in the ledger crashes the gem on purpose.

require "digest"
require "json"
require "mlx"

abort "#{$LOADED_FEATURES.grep(%r{/mlx\.rb\z}).first} has no working native extension" unless MLX.native_available?

require_relative "words"

module RubyParity
  # Evaluates the nodes that ruby_parity/reading/program.py makes: one method a kind of node.
  module Nodes
    module_function

    def evaluate(node, scope) = public_send(node.first, *node.drop(1), scope)
    def constant(value, _scope) = value
    def variable(name, scope) = scope.fetch(name)
    def word(kind, name, _scope) = Words.look_up(kind, name)

    def array(dtype_name, shape, data, _scope)
      dtype = Words.look_up("dtype", dtype_name)
      return MX.zeros(shape, dtype) if data.empty?

      flat = MX.view(MX.array([data].pack("H*").bytes, MX.uint8), dtype)
      Helpers.evaluate(flat.size == 1 ? MX.broadcast_to(MX.reshape(flat, []), shape) : MX.reshape(flat, shape))
    end

    def dict(items, scope)
      items.to_h { |key, item| [key.start_with?(":") ? key[1..].to_sym : key, evaluate(item, scope)] }
    end

    def let(items, body, scope)
      items.each { |name, item| scope = scope.merge(name => evaluate(item, scope)) }
      evaluate(body, scope)
    end

    def fn(label, parameters, body, scope)
      lambda do |*args, **kwargs|
        named = kwargs.transform_keys(&:to_s)
        fits = parameters.drop(args.size).sort == named.keys.sort && args.size <= parameters.size
        raise ArgumentError, "#{label} takes #{parameters}" unless fits

        CALLS << label
        evaluate(body, scope.merge(parameters.zip(args).to_h, named))
      end
    end

    def call(callee, args, kwargs, scope)
      evaluate(callee, scope).call(*args.map { evaluate(_1, scope) }, **dict(kwargs, scope).transform_keys(&:to_sym))
    end
  end

  # Talks to the harness through the mailbox folder.
  module Runner
    module_function

    def encode(value)
      case value
      when MX::Array then "#{Words.dtype_name(value)}[#{value.shape.join(",")}] #{hex(value)}"
      when Hash then value.to_h { |key, item| [key.is_a?(Symbol) ? ":#{key}" : key, encode(item)] }
      when Array then value.map { encode(_1) }
      else encode_plain(value)
      end
    end

    def encode_plain(value)
      case value
      when String then "'#{value}'"
      when nil, true, false, Numeric then value
      else "<object>"
      end
    end

    # Array#to_a ignores strides and rounds through Ruby numbers. Contiguous bytes do neither.
    def hex(array)
      return "" if array.shape.include?(0)

      MX.view(MX.contiguous(MX.reshape(array, [array.size])), MX.uint8).to_a.pack("C*").unpack1("H*")
    end

    def answer(request)
      MX.random_seed(request["seed"])
      reply = result_or_error(request["program"])
      reply.merge(calls: CALLS.slice!(0..).sort.tally, averages: AVERAGES.slice!(0..))
    end

    def result_or_error(program)
      { result: encode(Helpers.evaluate(Nodes.evaluate(program, {}))) }
    rescue StandardError, NotImplementedError => e
      { error: e.instance_of?(CaseError) ? "own" : "other", message: "#{e.class}: #{e.message.scrub}" }
    end

    def start(device, ranks)
      MX.set_default_device(device == "gpu" && MX.metal_is_available ? MX.gpu : MX.cpu)
      {
        gem: MLX::VERSION, mlx: MX.version, ruby: RUBY_VERSION, platform: RUBY_PLATFORM,
        utils_sha256: Digest::SHA256.file(UTILS.method(:checkpoint).source_location.first).hexdigest,
        device: MX.default_device.type.to_s == "gpu" ? "metal" : "cpu",
        ranks: ranks > 1 ? MX.init.size : 1
      }
    end

    def receive(path, harness)
      until File.exist?(path)
        Process.kill(0, harness) # Sends nothing, but raises if the harness was killed.
        sleep 0.002
      end
      JSON.parse(File.read(path), max_nesting: false)
    end

    def main(mailbox, device, ranks, harness)
      rank = ENV.fetch("OMPI_COMM_WORLD_RANK") { ENV.fetch("MLX_RANK", "0") }
      reply = start(device, Integer(ranks))
      0.step do |number|
        File.write("#{mailbox}/#{rank}.draft", JSON.generate(reply))
        File.rename("#{mailbox}/#{rank}.draft", "#{mailbox}/#{number}.#{rank}.reply")
        reply = answer(receive("#{mailbox}/#{number + 1}.#{rank}.request", Integer(harness)))
      end
    end
  end
end

RubyParity::Runner.main(*ARGV)
