"""The standard 3DGS PLY: which properties hold which variable."""


def properties_by_variable(coeffs: int) -> dict[str, list[str]]:
    """Return the properties in the order that trainers write, which some viewers insist on."""
    return {
        "position": ["x", "y", "z"],
        "normal": ["nx", "ny", "nz"],
        "sh_dc": [f"f_dc_{i}" for i in range(3)],
        "sh_rest": [f"f_rest_{i}" for i in range(3 * coeffs)],
        "opacity_logit": ["opacity"],
        "log_scale": [f"scale_{i}" for i in range(3)],
        "rotation": [f"rot_{i}" for i in range(4)],
    }
