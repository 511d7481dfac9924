import numba

import splatflow.core.jit  # noqa: F401


def test_a_users_generated_function_still_compiles_beside_our_kernels():
    scope = {}
    exec("def double(x): return 2 * x", scope)
    assert numba.njit(scope["double"])(21) == 42
