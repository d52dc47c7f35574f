"""The remedies of messages about a space, its trials and the file that holds them."""

from functools import partial

from lvm_lightning.bayesopt import Categorical, Optimizer, Real, minimize

from .following import rows

SPACE, LIMIT = {"x": (0.0, 1.0)}, {"z": {"high": 1}}
TRIALS = "x,y\n0.5,1\n"
FILES = {
    "space.yaml": "x: {low: 0, high: 1}",
    "no_yaml.yaml": "x: {low: 0",
    "no_space.yaml": "x:{low:0}",
    "twice.yaml": "x: {low: 0, high: 1}\nx: {low: 0, high: 2}",
    "two_numbers.yaml": "x: [0, 1]",
    "choices.yaml": "x: {choices: [0, 1]}",
    "one_number.yaml": "x: 1",
    "commas.yaml": "x: {low: 0,5, high: 1}",
    "nested.yaml": "x: [[a, b], c]",
    "quoted.yaml": "x: ['[a, b]', c]",
    "words.yaml": "x: [a, b]",
    "more_words.yaml": "x: [a, b, c]",
    "greek.yaml": "x: [α, β]",
    "trials.csv": "x,y\n",
    "trials_done.csv": TRIALS,
    "trials_with_z.csv": "x,y,z\n0.5,1,\n",
    "trials_with_gap.csv": "x,y\n,1\n",
    "trials_with_word.csv": "x,y\n0.5,spilt\n",
    "trials_failed.csv": "x,y\n0.5,failed\n",
    "trials_pending.csv": "x,y\n0.5,\n",
    "trials_of_c.csv": "x,y\nc,1\n",
    "trials_of_a.csv": "x,y\na,1\n",
    "trials_of_both.csv": "x,y\na,1\nb,2\n",
}


def tell(constraints=None, **trial):
    Optimizer(SPACE, constraints=constraints).tell(**{"params": {"x": 0.5}, "value": 1} | trial)


def best(constraints, outcomes):
    optimizer = Optimizer(SPACE, constraints=constraints)
    for outcome in outcomes:
        optimizer.tell(optimizer.ask(), 1, {"z": outcome})
    return optimizer.best


@rows(
    (partial(Real, low=1, high=1), "raise (high)", r"\1=2"),
    (partial(Real, low=0, high=1, log=True), "make (low) positive", r"\1=0.1"),
    (partial(Categorical, choices=[]), "give at least one", "choices=[a]"),
    (partial(Categorical, choices=["a", " "]), "None, or a text that is not empty", "choices=[a, None]"),
    (partial(Categorical, choices=["a", "A"]), "name them apart", "choices=[a, b]"),
    (partial(Categorical, choices=[1, 1.0]), "1 and 1.0 are the same .*; name them apart", "choices=[1, 2]"),
    (partial(Optimizer, space=[0, 1]), r"as in (\{.*\})", r"space=\1"),
    (partial(Optimizer, space={"x": 1}), r"a \(low, high\) or a list", {"space": SPACE}, {"space": {"x": ["a", "b"]}}),
    (partial(Optimizer, SPACE, constraints={"z": 1}), r"as in (\{.*\})", r"constraints={'z': \1}"),
    (partial(Optimizer, SPACE, constraints={"z": (1, 1)}), "widen it", {"constraints": {"z": (1, 2)}}),
    (partial(Optimizer, SPACE, log="log.xlsx"), r"save it as (\.csv)", r"log='log\1'"),
    (partial(Optimizer, space={"value": (0, 1)}, log="log.csv"), "rename a parameter", {"space": SPACE}),
    (partial(tell, params=0.5), "must be a dict of '(x)'", r"params={'\1': 0.5}"),
    (partial(tell, params={}), "lack '(x)'; give a value for each name", r"params={'\1': 0.5}"),
    (partial(tell, params={"x": 0.5, "w": 1}), "'w'; leave that out of the trial", "params={'x': 0.5}"),
    (partial(tell, value="bad"), "one number, or (None) for a failure", "value=2", r"value=\1"),
    (partial(tell, LIMIT), r"a dict of the constraints \['(z)'\]", r"outcomes={'\1': 1}"),
    (partial(tell, LIMIT, outcomes={"z": "?"}), "one number, or (None) if it is unknown", r"outcomes={'z': \1}"),
    (
        partial(best, constraints=LIMIT, outcomes=[2]),
        "try more, or widen them",
        "outcomes=[2, 0]",
        {"constraints": {"z": {"high": 3}}},
    ),
    (
        partial(minimize, f=lambda x: 1 / x, space={"x": [0]}, n_calls=1),
        "check the function and its ranges",
        {"space": {"x": [1]}},
    ),
)
def test_in_python(follow, row):
    follow(row)


@rows(
    ("optimize space=no_yaml.yaml", "is not YAML in UTF-8; correct it", "space=space.yaml"),
    ("optimize space=no_space.yaml", "its name, a colon, a space, and", "space=space.yaml"),
    ("optimize space=twice.yaml", "remove one", "space=space.yaml"),
    (
        "optimize space=two_numbers.yaml",
        r"write \{low: 0, high: 1\} or \{choices: \[0, 1\]\}",
        "space=space.yaml",
        "space=choices.yaml",
    ),
    ("optimize space=one_number.yaml", "is written as .* or a list of choices", "space=space.yaml", "space=words.yaml"),
    ("optimize space=commas.yaml", "Numbers take a decimal point", "space=space.yaml"),
    ("optimize space=nested.yaml", "put it in quotes", "space=quoted.yaml"),
    ("optimize report=page.pdf", r"must end in (\.html)", r"report=page\1"),
    ("optimize n=0", r"or propose some with (n=5)", r"\1"),
    (
        "optimize experiments=trials_done.csv constraints={z:{high:1}}",
        "add one, empty where it is unknown",
        "experiments=trials_with_z.csv",
    ),
    (
        "optimize experiments=trials_with_gap.csv",
        "fill it in, or remove the row",
        "experiments=trials_done.csv",
        "experiments=trials.csv",
    ),
    (
        "optimize experiments=trials_with_word.csv",
        "correct it, or write failed, or leave it empty",
        "experiments=trials_failed.csv",
        "experiments=trials_pending.csv",
    ),
    (
        "optimize space=words.yaml experiments=trials_of_c.csv",
        "correct it, or change the space",
        "experiments=trials_of_a.csv",
        "space=more_words.yaml",
    ),
    ("optimize space=words.yaml experiments=trials_of_both.csv noisy=false", "widen it", "space=more_words.yaml"),
    ("optimize space=greek.yaml data.encoding=cp1252", "save it as CSV UTF-8", "-data.encoding"),
)
def test_on_the_command_line(follow, row, monkeypatch):
    monkeypatch.setattr("lvm_lightning.cli.laboratory.write_optimization", lambda *contents: None)  # figures are slow
    follow(row)
