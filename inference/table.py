def format_results(results):
    return str({m: {k: v for k, v in f.items() if isinstance(v, float)} for m, f in results["modes"].items()})
