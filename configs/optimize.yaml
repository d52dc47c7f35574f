defaults:
  - _self_
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

space: ??? # a YAML file with a line for each parameter
experiments: ??? # a CSV with a column for each parameter and one for the objective; made if absent
objective: ??? # its column. Leave a cell empty while the experiment is pending; write failed if it failed
goal: ??? # maximize | minimize
constraints: null # limits on other measured columns: 'constraints={impurity:{high:2.5},purity:{low:90}}'
n: 1 # rows to add; 0: only the report
noisy: true # false: the same settings always give the same value, so none is proposed twice
acquisition: ei # ei | ucb | thompson
seed: 0
report: null # null: <experiments>-report.html

data: # for a file that could be read in more than one way
  encoding: null
  delimiter: null
  decimal: null
  header_row: null

hydra:
  run:
    dir: .
  output_subdir: null
  help:
    template: |
      Propose the next experiments, for example:
        lvm-optimize space=space.yaml experiments=runs.csv objective=yield goal=maximize n=4

      A space looks like this:
        temperature: {low: 20, high: 80, step: 0.5}
        catalyst: {low: 0.01, high: 10, log: true}
        solvent: [water, ethanol, acetone]

      Change any value (key=value):

      $CONFIG
