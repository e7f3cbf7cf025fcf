import numpy as np
import pytest
import xarray as xr
from scipy import stats

import melding
from melding import Meld, SpecificationError, Submodel, UnreliableResult


def sample(distance=0.5, draws=1000, divergent=0.0):
    rng, submodels = np.random.default_rng(1), []
    for name, mean in (("a", 0), ("b", distance)):
        groups = {
            "posterior": {"x": rng.normal(mean, 1, (4, draws))},
            "sample_stats": {"diverging": rng.random((4, draws)) < divergent * (name == "b")},
        }
        tree = xr.DataTree.from_dict(
            {
                group: xr.Dataset({key: (("chain", "draw"), array) for key, array in own.items()})
                for group, own in groups.items()
            }
        )
        submodels.append(Submodel.from_draws(name, ["x"], tree, stats.norm(0, 10)))
    return Meld(submodels).sample(random_seed=1, progressbar=False)


def cautions(diagnosis):
    return [finding for finding in diagnosis.findings if finding.level == "caution"]


def test_a_sound_fit_has_the_same_diagnosis_from_disk(tmp_path):
    fit = sample()
    fit.to_netcdf(tmp_path / "fit.nc")
    diagnosis = melding.diagnose(fit)
    assert diagnosis.verdict == "sound" and not any(f.advice for f in diagnosis.findings)
    assert melding.diagnose(tmp_path / "fit.nc") == diagnosis
    assert melding.diagnose(xr.open_datatree(tmp_path / "fit.nc")) == diagnosis
    words = " ".join(str(diagnosis).split())
    assert f"{melding.summary(fit).loc['x', 'ess']:,.0f} effective draws" in words
    assert all(part in words for part in ("distinct", "overlap", "Estimated densities cause"))


def test_divergences_are_laid_at_the_right_door():
    (finding,) = cautions(melding.diagnose(sample(divergent=0.03)))
    assert finding.stage.startswith("Stage one: b") and "diverged" in finding.text


def test_few_input_draws_call_for_more():
    diagnosis = melding.diagnose(sample(draws=80))
    assert diagnosis.verdict == "caution" and "more draws" in cautions(diagnosis)[-1].advice


def test_a_refused_fit_gives_its_reasons(tmp_path):
    with pytest.raises(UnreliableResult) as refusal:
        sample(distance=9)
    refusal.value.fit.to_netcdf(tmp_path / "fit.nc")
    diagnosis = melding.diagnose(tmp_path / "fit.nc")
    assert diagnosis.verdict == "refused" and diagnosis.findings[0].text in str(refusal.value)


@pytest.mark.parametrize("other", [None, xr.DataTree(), {}])
def test_anything_else_is_refused(other):
    with pytest.raises(SpecificationError, match="one fit made by a Meld"):
        melding.diagnose(other)
