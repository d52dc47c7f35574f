"""What is given beside X reaches the right rows, or is refused with a remedy that works."""

import numpy as np
import pandas as pd
import pytest
from sklearn.model_selection import cross_val_score

from lvm_lightning import VAE, BayesianLinearRegression, GPRegressor, KNNClassifier, StateSpaceModel
from lvm_lightning.errors import InputError

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
KEYS, INPUTS = ["shop", "month"], ["price", "offer"]


def level(**options):
    held = {"transition_covariance": 0.01, "observation_covariance": 0.01}
    return StateSpaceModel(structure="local_level", parameter_uncertainty=False, **held, **options)


@pytest.fixture(scope="module")
def sales():
    generator, months = np.random.default_rng(0), pd.date_range("2020", periods=24, freq="MS")
    frame = pd.DataFrame({"shop": np.repeat(["a", "b"], 24), "month": np.tile(months, 2)})
    frame = frame.assign(price=generator.normal(size=48), offer=generator.choice(["no", "yes"], 48))
    return frame.assign(sold=3 * (frame["offer"] == "yes") - 2 * frame["price"] + generator.normal(0, 0.1, 48))


@pytest.fixture(scope="module")
def past(sales):
    return sales[sales["month"] < "2021-09"]


@pytest.fixture(scope="module")
def model(past):
    model = level(time="month", group="shop").fit(past[[*KEYS, "sold"]], inputs=past[INPUTS])
    np.testing.assert_allclose(model.coef_, [-2, 3], atol=0.1)
    return model


@pytest.mark.parametrize("form", ["columns", "index", "text"])
def test_inputs_are_matched_by_their_time_and_group(sales, past, model, form):
    y, u = past[[*KEYS, "sold"]], sales.drop(columns="sold").sample(frac=1, random_state=0, ignore_index=True)
    u = {"columns": u, "index": u.set_index(KEYS), "text": u.astype({"month": "str"})}[form]
    np.testing.assert_allclose(level(time="month", group="shop").fit(y, inputs=u).coef_, model.coef_)
    np.testing.assert_allclose(model.score_samples(y, inputs=u), model.score_samples(past))
    np.testing.assert_allclose(model.smooth(y, inputs=u), model.smooth(past))
    expected = model.forecast(4, inputs=sales.drop(past.index))
    pd.testing.assert_frame_equal(model.forecast(4, inputs=u), expected)
    pd.testing.assert_frame_equal(model.forecast(4, y, inputs=u), expected)
    pd.testing.assert_frame_equal(model.forecast(4, y[y["shop"] == "b"], inputs=u), expected.loc[["b"]])


def test_inputs_may_name_columns_of_x(past, model):
    named = level(time="month", group="shop").fit(past, inputs=INPUTS)
    np.testing.assert_allclose(named.coef_, model.coef_)
    assert named.score(past, inputs=INPUTS) == named.score(past) == pytest.approx(model.score(past))
    with pytest.raises(InputError, match="X has no column 'cost', which inputs needs"):
        level(time="month", group="shop").fit(past, inputs=["cost"])
    with pytest.raises(InputError, match="without the input 'sold'"):
        named.score(past, inputs="sold")
    with pytest.raises(InputError, match="future values, not their names"):
        named.forecast(2, past, inputs=INPUTS)


def test_inputs_that_contradict_x_are_refused(past, model):
    y, u = past[[*KEYS, "sold"]].reset_index(drop=True), past.drop(columns="sold").reset_index(drop=True)
    backwards = u[::-1].reset_index(drop=True)
    for message, X, inputs in (
        ("inputs has no row for a, 2020-04-01", y, u.drop(3)),
        ("row 40, column 'month' is at the same step", y, pd.concat([u, u[:1]], ignore_index=True)),
        ("give inputs the column 'shop' too", y, backwards.drop(columns="shop")),
        ("give inputs the column 'month' too", y, backwards.drop(columns="month")),
        (r"inputs.loc\[X.index\]", y, u[INPUTS][::-1]),
        ("different values of 'price'", past, u.assign(price=0.0)),
    ):
        with pytest.raises(InputError, match=message):
            model.score(X, inputs=inputs)
    for inputs in (backwards, u[INPUTS][::-1].loc[y.index], u[INPUTS].to_numpy(), u.drop(columns="shop")):
        assert model.score(y, inputs=inputs) == pytest.approx(model.score(past))


def test_without_times_a_forecast_takes_the_inputs_of_x_and_then_the_future_ones(sales):
    y, u = sales[["sold"]].to_numpy()[:20], sales["offer"].tolist()[:23]
    model = level().fit(y, inputs=u[:20])
    with pytest.raises(InputError, match="a row for each of X's 20 rows, and after those one for each future step"):
        model.forecast(3, y, inputs=u[20:])
    np.testing.assert_allclose(model.forecast(3, y, inputs=u), model.forecast(3, inputs=u[20:]))


def test_a_new_level_of_an_input_is_not_told_to_be_left_empty(sales, past, model):
    future = sales.drop(past.index).assign(offer="double")
    with pytest.raises(InputError, match=r"knows 'no', 'yes'; use one, or fit again with rows that have it\.$"):
        model.forecast(1, inputs=future)
    with pytest.raises(InputError, match=r"too large to model\. Correct it\.$"):
        model.forecast(1, inputs=future.assign(offer="no", price=np.inf))
    again = level(time="month", group="shop").fit(past.assign(offer=["double", *past["offer"][1:]]), inputs=INPUTS)
    assert len(again.forecast(1, inputs=future)) == len(model.forecast(1, inputs=future.assign(offer="no"))) == 2


def test_every_verb_refuses_values_in_another_order(sales):
    X, y, offer = sales[["price"]], sales["sold"], sales["offer"]
    line, classes = BayesianLinearRegression().fit(X, y), KNNClassifier().fit(X, offer)
    vae = VAE(1, hidden=[4], max_epochs=1, eval_samples=2, random_state=0)
    for name, values, verb in (
        ("y", y, lambda v: BayesianLinearRegression().fit(X, v).score(X, y)),
        ("y", y, lambda v: line.score(X, v)),
        ("y", y, lambda v: line.log_likelihood(X, v).sum()),
        ("y", offer, lambda v: classes.score(X, v)),
        ("sample_weight", y.abs(), lambda v: line.score(X, y, v)),
        ("sample_weight", y.abs(), lambda v: classes.score(X, offer, v)),
        ("condition", offer, lambda v: vae.fit(X, condition=v).score(X, condition=offer)),
        (r"condition\['offer'\]", offer, lambda v: vae.score(X, condition={"offer": v})),
    ):
        with pytest.raises(InputError, match=rf"^{name} has the index of X in another order; give {name}\.loc"):
            verb(values[::-1])
        assert verb(values[::-1].loc[X.index]) == verb(values)
    with pytest.raises(InputError, match="noise_std has the index of X in another order"):
        GPRegressor().fit(X, y, noise_std=y.abs()[::-1])
    with pytest.raises(InputError, match="condition has the column 'month' of X in another order"):
        vae.score(sales, condition=sales[["month", "offer"]][::-1].reset_index(drop=True))


def test_other_labels_are_refused_and_other_row_numbers_are_told(sales):
    dated = sales[:24].set_index("month")
    X, y = dated[["price"]][1:], dated["sold"][:-1]
    with pytest.raises(InputError, match=r"different indexes; .* X.align\(y, join='inner', axis=0\)"):
        BayesianLinearRegression().fit(X, y)
    aligned = BayesianLinearRegression().fit(*X.align(y, join="inner", axis=0))
    assert aligned.coef_ == pytest.approx(BayesianLinearRegression().fit(X[:-1], y[1:].to_numpy()).coef_)
    X, y = sales[["price"]].drop(5), sales["sold"].drop(5).reset_index(drop=True)
    with pytest.warns(UserWarning, match="different row numbers, and are matched by position"):
        scores = cross_val_score(BayesianLinearRegression(), X, y, cv=2, error_score="raise")
    np.testing.assert_allclose(scores, cross_val_score(BayesianLinearRegression(), X, y.to_numpy(), cv=2))
