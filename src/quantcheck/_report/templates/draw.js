for (const holder of document.querySelectorAll(".qc-plot")) {
  const figure = JSON.parse(holder.nextElementSibling.textContent);
  Plotly.newPlot(holder, figure.data, figure.layout, {
    responsive: true,
    displaylogo: false,
    modeBarButtons: [["resetScale2d", "toImage"]],
  });
}
