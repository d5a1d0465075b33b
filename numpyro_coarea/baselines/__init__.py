"""Other ways to impose a constraint, to compare CoCoS with. All but rejection are biased."""

from numpyro_coarea.baselines.comparison import compare
from numpyro_coarea.baselines.draws import Draws
from numpyro_coarea.baselines.gauss_newton import projection
from numpyro_coarea.baselines.kernels import Hausdorff, Tikhonov
from numpyro_coarea.baselines.penalty import guided_langevin, soft_penalty
from numpyro_coarea.baselines.residual_band import band_convergence, rejection

__all__ = [
    "Draws",
    "Hausdorff",
    "Tikhonov",
    "band_convergence",
    "compare",
    "guided_langevin",
    "projection",
    "rejection",
    "soft_penalty",
]
