//! Drives the pod manager and the workers through hours of faults, on a simulated node and clock.
//!
//! The state machines are the real ones. [`agent`] stands in for their tasks, [`runtime`] for the container runtime,
//! and [`world`] for the API server and the clock. Each of them asserts what must hold at every step.

mod agent;
mod runtime;
mod world;

use std::time::Duration;

use self::world::World;

const SEEDS: u64 = 2;
const SPAN: Duration = Duration::from_hours(2);

#[test]
fn hours_of_faults_run_nothing_twice_and_leave_nothing_behind() {
    let seeds = std::env::var("KEELET_MODEL_SEEDS").map_or(SEEDS, |count| count.parse().unwrap());
    for seed in 0..seeds {
        println!("seed {seed}");
        let mut world = World::new(seed);
        while world.elapsed() < SPAN {
            world.inject_fault();
            let pause = world.random_pause();
            world.run_for(pause);
        }
        world.heal();
        world.assert_pods_have_settled_and_workers_are_idle();
        world.delete_all_pods();
        world.assert_nothing_is_left();
    }
}
