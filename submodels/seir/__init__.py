"""SEIR models of daily deaths, after Annan and Hargreaves (2020). Defaults are the UK's in 2020."""

from .dynamics import expected_deaths
from .models import BrownianR, TwoPhase
from .simulate import simulate_deaths

__all__ = ["BrownianR", "TwoPhase", "expected_deaths", "simulate_deaths"]
