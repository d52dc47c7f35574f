_target_: semi_supervised.few_labels
labels: 50
