//! Latency against throughput, as SVG. The viewer supplies the font, so none is needed here.

use anyhow::{Context, Result};
use plotters::prelude::*;

use super::Sample;

const SIZE: (u32, u32) = (760, 440);
const FONT: (&str, u32) = ("sans-serif", 17);
/// From Okabe and Ito's palette, which colour-blind readers can tell apart.
const COLOURS: [RGBColor; 2] = [RGBColor(0, 114, 178), RGBColor(213, 94, 0)];

/// One server at rising rates.
#[derive(serde::Serialize)]
pub(crate) struct Curve {
    pub name: String,
    pub points: Vec<Sample>,
}

impl Curve {
    /// Thousands of operations a second, and microseconds.
    fn line(&self, latency: fn(&Sample) -> Option<f64>) -> Vec<(f64, f64)> {
        let point = |sample: &Sample| Some((sample.per_second / 1e3, latency(sample)?));
        self.points.iter().filter_map(point).collect()
    }
}

pub(super) fn draw(curves: &[Curve]) -> Result<String> {
    let mut lines = Vec::new();
    for (curve, colour) in curves.iter().zip(COLOURS.iter().cycle()) {
        let (bold, faint) = (colour.stroke_width(3), colour.mix(0.5).stroke_width(2));
        lines.push((format!("{}, p99", curve.name), bold, curve.line(|sample| sample.p99_us)));
        lines.push((format!("{}, p50", curve.name), faint, curve.line(|sample| sample.p50_us)));
    }
    let points = || lines.iter().flat_map(|(_, _, points)| points.iter().copied());
    let rate_max = points().map(|(rate, _)| rate).reduce(f64::max).context("nothing to plot")?;
    let decades = || points().map(|(_, latency_us)| latency_us.max(1.0).log10());
    let bottom = 10f64.powf(decades().fold(f64::INFINITY, f64::min).floor());
    // A spare decade keeps the legend clear of the lines.
    let top = 10f64.powf(decades().fold(0.0, f64::max).ceil() + 1.0);

    let mut svg = String::new();
    {
        let canvas = SVGBackend::with_string(&mut svg, SIZE).into_drawing_area();
        canvas.fill(&WHITE)?;
        let mut chart = ChartBuilder::on(&canvas)
            .margin(16)
            .x_label_area_size(48)
            .y_label_area_size(84)
            .build_cartesian_2d(0.0..rate_max * 1.05, (bottom..top).log_scale())?;
        chart
            .configure_mesh()
            .x_desc("thousands of operations a second")
            .y_desc("latency, µs")
            .x_label_formatter(&|rate| format!("{}", (rate * 100.0).round() / 100.0))
            .y_label_formatter(&|latency_us| format!("{latency_us:.0}"))
            .max_light_lines(0)
            .label_style(FONT)
            .draw()?;
        for (label, style, points) in lines {
            chart
                .draw_series(LineSeries::new(points, style.filled()).point_size(3))?
                .label(label)
                .legend(move |(x, y)| PathElement::new([(x, y), (x + 20, y)], style));
        }
        chart
            .configure_series_labels()
            .position(SeriesLabelPosition::UpperRight)
            .background_style(WHITE.mix(0.8))
            .label_font(FONT)
            .draw()?;
        canvas.present()?;
    }
    Ok(svg)
}
