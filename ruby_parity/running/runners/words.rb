# frozen_string_literal: true

# What each word of ruby_parity/reading/vocabulary.py means in Ruby. words.py is its twin.
module RubyParity
  MX = MLX::Core
  UTILS = MLX::NN::Utils

  # rubocop:disable Style/MutableConstant -- these are logs
  CALLS = []
  AVERAGES = []
  REDUCTIONS = []
  # rubocop:enable Style/MutableConstant

  # What the word `raise` raises.
  class CaseError < StandardError; end

  # An object that is no tree. Unlike a Struct, it has no `size`.
  class CaseObject
    attr_reader :state

    def initialize(members)
      @state = members
    end
  end

  # A module whose members and forward function a case supplies.
  class CaseModule < MLX::NN::Module
    def initialize(members, forward = nil)
      super()
      @forward = forward
      members.each { |name, member| assign_member(name.to_s, member) }
    end

    def call(...) = @forward.call(self, ...)
  end

  # Logs each reduction and changes nothing.
  module LoggedAllSum
    def all_sum(*)
      super.tap { REDUCTIONS << "#{_1.size} #{Words.dtype_name(_1)}" }
    end
  end
  MX.singleton_class.prepend(LoggedAllSum)

  # The words that are not found by name in the gem.
  module Helpers
    module_function

    def value_and_grad(...) = UTILS.value_and_grad(...)
    def checkpoint(...) = UTILS.checkpoint(...)
    def checkpoint_block(mod, block) = UTILS.checkpoint(mod, &block)
    def contains_array_leaf(tree) = UTILS.contains_array_leaf?(tree)
    def average_gradients(...) = Words.traced_average(UTILS, ...)
    def nn_average_gradients(...) = Words.traced_average(MLX::NN, ...)
    def module(...) = CaseModule.new(...)
    def list(*items) = items
    def get(value, *keys) = keys.reduce(value) { |at, key| (at.respond_to?(:state) ? at.state : at).fetch(key) }
    def do(*values) = values.last
    def repeat(count, function) = Array.new(count) { function.call(_1) }
    def evaluate(tree) = tree.tap { MX.eval(Words.arrays_in(tree)) }
    def object(members) = CaseObject.new(members)
    def raise = Kernel.raise(CaseError, "raised by the case")
    def uniform(*shape) = MX.uniform(shape, 0.0, 1.0)
    def cross_entropy(...) = MLX::NN::Losses.cross_entropy(...)
    def causal_mask(size) = MLX::NN::MultiHeadAttention.create_additive_causal_mask(size)
    def world = MX.init
    def subgroup(color) = MX.init.split(color)
    def group_of_size(size) = Object.new.tap { |group| group.define_singleton_method(:size) { size } }
    def stream = MX.new_stream(MX.cpu)
  end

  # Finds the value of a word.
  module Words
    module_function

    def look_up(kind, name)
      case kind
      when "dtype" then MX.public_send(name == "bool" ? "bool_" : name)
      when "core" then MX.method(name)
      when "layer" then MLX::NN.const_get(name).method(:new)
      when "optimizer" then MLX::Optimizers.const_get(name).method(:new)
      when "method" then ->(target, *args, **kwargs) { target.public_send(name, *args, **kwargs) }
      else Helpers.method(name.downcase)
      end
    end

    def dtype_name(array) = array.dtype.name.to_s.delete_suffix("_")

    def arrays_in(tree)
      return arrays_in(tree.values) if tree.is_a?(Hash)

      tree.is_a?(Array) ? tree.flat_map { arrays_in(_1) } : [tree].grep(MX::Array)
    end

    def traced_average(home, gradients, *args, **kwargs)
      home.average_gradients(gradients, *args, **kwargs).tap do |result|
        built = REDUCTIONS.slice!(0..)
        same = result.equal?(gradients)
        # MLX is lazy: reductions built before a fallback are dropped and never run.
        AVERAGES << { returned_input: same, reductions: same ? [] : built }
      end
    end
  end
end
