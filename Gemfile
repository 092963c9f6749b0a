# frozen_string_literal: true

source "https://rubygems.org"

ruby ">= 3.1"

# The release that the recordings come from. The weekly CI run lifts the pin.
gem "mlx", ENV.fetch("MLX_GEM_VERSION", "0.30.7.2")
gem "rake", "~> 13.0"
