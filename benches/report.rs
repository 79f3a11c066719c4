//! Timing, the table, and the chart.

use std::time::{Duration, Instant};

/// By name. Less is better in each.
pub type Figures = Vec<(String, f64)>;

pub fn milliseconds(work: impl FnOnce()) -> f64 {
    let began = Instant::now();
    work();
    began.elapsed().as_secs_f64() * 1000.0
}

pub fn milliseconds_until(mut check: impl FnMut() -> bool) -> f64 {
    let deadline = Instant::now() + Duration::from_secs(900);
    milliseconds(|| {
        while !check() {
            assert!(Instant::now() < deadline, "waited in vain");
            std::thread::sleep(Duration::from_millis(2));
        }
    })
}

pub fn median(mut samples: Vec<f64>) -> f64 {
    samples.sort_by(f64::total_cmp);
    samples[samples.len() / 2].midpoint(samples[(samples.len() - 1) / 2])
}

/// keelet's figures as shares of upstream's.
#[derive(Default)]
pub struct Report(Figures);

impl Report {
    /// Prints the rows, as a Markdown table.
    pub fn add(&mut self, upstream: &Figures, keelet: &Figures) {
        println!("\n| Figure | Upstream | keelet | Ratio |\n|---|--:|--:|--:|");
        for (index, (name, ours)) in keelet.iter().enumerate() {
            let Some((_, theirs)) = upstream.get(index) else {
                println!("| {name} | | {ours:.1} | |");
                continue;
            };
            println!("| {name} | {theirs:.1} | {ours:.1} | {:.3} |", ours / theirs);
            self.0.push((name.clone(), ours / theirs));
        }
    }

    pub fn chart(&self) -> String {
        let mut bars = String::new();
        for (row, (name, ratio)) in self.0.iter().enumerate() {
            let y = 36 + 22 * row;
            let width = 360.0 * ratio.min(1.0);
            let name = name.split(" (").next().unwrap_or(name);
            bars += &format!(
                "<g transform='translate(300 {y})'><text x='-8' y='12' text-anchor='end'>{name}</text>\
                 <rect width='360' height='16' fill='#ddd'/><rect width='{width:.1}' height='16' fill='#1b6ca8'/>\
                 <text x='368' y='12'>{:.1}%</text></g>\n",
                ratio * 100.0
            );
        }
        let height = 44 + 22 * self.0.len();
        format!(
            "<svg xmlns='http://www.w3.org/2000/svg' width='720' height='{height}' font-family='sans-serif' font-size='12'>\n\
             <rect width='720' height='{height}' fill='white'/>\n\
             <text x='300' y='22' font-weight='bold'>keelet as a share of the kubelet and kube-proxy; less is better</text>\n\
             {bars}</svg>\n"
        )
    }
}
