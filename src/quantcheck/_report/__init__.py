"""Results, shown in the terminal or a notebook, or saved as JSON, HTML or Markdown.

pandas, jinja2 and plotly are slow to import, so nothing imports them until it needs them:
`frames.frame` imports pandas, `pages` imports jinja2 when it renders, and `plots`,
`candidate_plots` and `plotting` are imported only inside the functions that draw.
"""
