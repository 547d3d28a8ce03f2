//! Data parallelism, and what reaches every rank of every replica.

use std::sync::atomic::{AtomicBool, Ordering};

use serde_json::{Value, json};

use crate::control::{answer, other_weights};
use crate::harness::*;

const SCALE: &str = "/scale_elastic_ep";

fn on_replica(server: &Server, rank: &str) -> (u16, Value) {
    let headers = [("content-type", "application/json"), ("x-data-parallel-rank", rank)];
    let response = server.send("POST", TEXT, &headers, text(json!({ "logprobs": 0 })).to_string().as_bytes());
    (response.status().as_u16(), response.into_body().parse().unwrap())
}

fn of_engine(server: &Server, name: &str, engine: usize) -> f64 {
    server.metric(name, &format!("engine=\"{engine}\""))
}

#[test]
fn a_conversation_stays_with_the_replica_that_has_it_cached() {
    let server = Server::start(command(checkpoint().path(), "-dp 3").env("VLLM_LOG_STATS_INTERVAL", "0.05"));
    for turn in 1..=4 {
        for conversation in [0, 1, 2, 2] {
            server.complete(json!({ "prompt": vec![conversation; 48 * turn + 1] }));
        }
    }
    let hits = [0, 1, 2].map(|engine| of_engine(&server, "vllm:prompt_tokens_cached_total", engine));
    assert_eq!(hits, [48.0 * 6.0, 48.0 * 6.0, 48.0 * 16.0]);
    server.logged("Engine 002: Avg prompt throughput");

    assert_eq!(on_replica(&server, "1").0, 200);
    assert_eq!(of_engine(&server, "vllm:request_success_total", 1), 5.0);
    for rank in ["3", "-1", "one"] {
        let (status, reply) = on_replica(&server, rank);
        assert!(status == 400 && reply.to_string().contains("from 0 to 2"), "{reply}");
    }
}

#[test]
fn replicas_come_and_go_without_losing_a_request() {
    let server = Server::tiny("--enable-elastic-ep --elastic-ep-max-dp-size 3");
    let (expected, is_done) = (answer(&server), AtomicBool::new(false));
    std::thread::scope(|scope| {
        for _ in 0..3 {
            scope.spawn(|| {
                while !is_done.load(Ordering::Relaxed) {
                    assert_eq!(answer(&server), expected);
                }
            });
        }
        let statuses = [3, 1, 2].map(|size| {
            let scaled = server.post(SCALE, &json!({ "new_data_parallel_size": size })).0;
            [scaled, on_replica(&server, &(size - 1).to_string()).0, on_replica(&server, &size.to_string()).0]
        });
        is_done.store(true, Ordering::Relaxed);
        assert_eq!(statuses, [[200, 200, 400]; 3]);
    });
    assert!(of_engine(&server, "vllm:request_success_total", 2) >= 1.0);
    assert_refused(&server, SCALE, &json!({ "new_data_parallel_size": 4 }), "1 to 3");
    assert_refused(
        &server,
        SCALE,
        &json!({ "new_data_parallel_size": 1, "drain_timeout": -1 }),
        "drain_timeout",
    );

    let _running = [0, 1].map(|engine| {
        let connection = server.begin(&merged(endless(false), json!({ "prompt": [engine] })));
        eventually("it runs", || server.metric("vllm:num_requests_running", "") > 128.0 * f64::from(engine));
        connection
    });
    assert_eq!(server.post(SCALE, &json!({ "new_data_parallel_size": 1, "drain_timeout": 0.05 })).0, 408);
    assert_eq!(server.ok("/is_scaling_elastic_ep", &json!({}))["is_scaling_elastic_ep"], false);
}

#[test]
fn sleep_and_new_weights_reach_every_rank_and_a_replica_that_is_added() {
    let (folder, other) = (checkpoint(), other_weights());
    let server = Server::in_dev_mode(&folder, "-tp 2 -dp 2 --enable-elastic-ep --elastic-ep-max-dp-size 3");
    let reply = |server: &Server, rank| on_replica(server, rank).1["choices"].take();
    let (old, new) = (reply(&server, "0"), reply(&Server::in_dev_mode(&other, "-tp 2"), "0"));
    assert_eq!(
        ["", "?include_dp=false"].map(|query| server.get(&format!("/get_world_size{query}")).1),
        [4, 2].map(|size| json!({ "world_size": size }).to_string())
    );
    server.ok("/sleep", &json!({}));
    assert_eq!(server.metric("vllm:engine_sleep_state", "weights_offloaded"), 2.0);
    server.ok("/wake_up", &json!({}));
    assert_eq!(reply(&server, "1"), old);

    server.ok("/start_weight_update", &json!({}));
    server.ok("/update_weights", &json!({ "update_info": { "weights_path": other.path() } }));
    assert_refused(&server, SCALE, &json!({ "new_data_parallel_size": 3 }), "update is under way");
    server.ok("/finish_weight_update", &json!({}));
    server.ok(SCALE, &json!({ "new_data_parallel_size": 3 }));
    assert!(old != new && ["0", "1", "2"].iter().all(|rank| reply(&server, rank) == new));
}
