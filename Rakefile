# frozen_string_literal: true

require "shellwords"

# Every task but lint passes ARGS on, as in: rake parity:live ARGS="--device gpu"
def script(name, *options)
  sh("bin/#{name}", *options, *ENV.fetch("ARGS", "").shellsplit, verbose: false) do |ok, status|
    exit(status.exitstatus || 2) unless ok
  end
end

task default: :parity

desc "Compare Python with the gem: live where it is installed, else with its recordings"
task(:parity) { script "parity" }

namespace :parity do
  desc "Compare Python with the real gem, which must be installed"
  task(:live) { script "parity", "--gem", "live" }

  desc "Record the real gem's outcomes again"
  task(:record) { script "parity", "--record" }

  desc "Run random cases against the real gem (500, from seed 0, by default)"
  task :fuzz, %i[count seed] do |_task, args|
    args.with_defaults(count: "500", seed: "0")
    script "parity", "--fuzz", args[:count], "--seed", args[:seed]
  end
end

desc "Run the tests"
task(:test) { script "test" }

desc "Run the benchmarks"
task(:bench) { script "bench" }

desc "Run ruff, mypy and rubocop"
task(:lint) { sh "bin/lint", verbose: false }
