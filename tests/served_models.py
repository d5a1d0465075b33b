"""UM-Bridge models for the tests, in a module that their server's process can import."""

import numpy as np
import umbridge

from benchmarks.numpy_darcy import Rod


class ServedRod(umbridge.Model):
    def __init__(self, name, *kinds):
        super().__init__(name)
        self.kinds, self.rod = kinds, Rod()

    def get_input_sizes(self, config):
        return [8]

    def get_output_sizes(self, config):
        return [3]

    def __call__(self, parameters, config):
        return [self.rod.forward(np.array(parameters[0])).tolist()]

    def gradient(self, out_wrt, in_wrt, parameters, sens, config):
        return self.rod.vjp(np.array(parameters[0]), np.array(sens)).tolist()

    def apply_jacobian(self, out_wrt, in_wrt, parameters, vec, config):
        return self.rod.jvp(np.array(parameters[0]), np.array(vec)).tolist()

    def supports_evaluate(self):
        return True

    def supports_gradient(self):
        return "vjp" in self.kinds

    def supports_apply_jacobian(self):
        return "jvp" in self.kinds


class Blocks(ServedRod):
    """(a), (b, c) to factor·a·(b, c), (√a). It gives NaN below a = 0, and raises there."""

    def __init__(self, name):
        super().__init__(name, "vjp", "jvp")

    def get_input_sizes(self, config):
        return [1, 2]

    def get_output_sizes(self, config):
        return [2, 1]

    def __call__(self, parameters, config):
        (a,), rest = parameters
        return [[config["factor"] * a * each for each in rest], [float(np.sqrt(a)) * (a / a)]]

    def gradient(self, out_wrt, in_wrt, parameters, sens, config):
        return (sens @ self._block(out_wrt, in_wrt, parameters, config)).tolist()

    def apply_jacobian(self, out_wrt, in_wrt, parameters, vec, config):
        return (self._block(out_wrt, in_wrt, parameters, config) @ vec).tolist()

    def _block(self, row, column, parameters, config):
        ((a,), rest), factor = parameters, config["factor"]
        first = [factor * np.array(rest)[:, None], factor * a * np.eye(2)]
        return [first, [np.array([[0.5 / a**0.5]]), np.zeros((1, 2))]][row][column]
