"""Test helper: a seeded exact analysis of an injection."""


def run_exact(model, injection, **options):
    defaults = {"prior": "bbh", "seed": 0, "ess": 300}
    return model.infer(injection.strain, injection.gps, injection.psd, **defaults | options)
