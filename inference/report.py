def render_report(results):
    return ""
