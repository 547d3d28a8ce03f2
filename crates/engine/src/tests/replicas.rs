//! Several engines behind one handle.

use super::*;

const PATIENCE: Duration = Duration::from_secs(300);

fn replica() -> Replica {
    (
        Box::new(Scripted::new(CacheLayout { groups: vec![CacheGroup::Full], blocks: 100 }, CONFIG)),
        Arc::new(()),
    )
}

fn start(count: usize) -> Replicas {
    let load: LoadReplica = Box::new(|index| if index < 3 { Ok(replica()) } else { Err("no memory".into()) });
    Replicas::start(CONFIG, LIMITS, (0..count).map(|_| replica()).collect(), Some((4, load))).unwrap()
}

fn submit(replicas: &Replicas, stem: u32, wanted: Option<usize>) -> (usize, Events) {
    let request = Arc::new(Request::new(spec((0..100).map(|at| stem * at), 20), &LIMITS).unwrap());
    let engine = replicas.route(&request, wanted);
    (engine.index(), engine.submit(request))
}

async fn count_tokens(mut events: Events) -> usize {
    let mut kinds = Vec::new();
    while let Some(event) = events.next().await {
        kinds.push(event.kind);
    }
    output(&kinds).0.len()
}

#[tokio::test]
async fn requests_go_where_their_prefix_is_and_else_where_the_load_is_least() {
    let replicas = start(3);
    let (indices, events): (Vec<_>, Vec<_>) = (1..=3).map(|stem| submit(&replicas, stem, None)).unzip();
    assert_eq!(indices, [0, 1, 2]);
    futures_util::future::join_all(events.into_iter().map(count_tokens)).await;
    assert_eq!([3, 3, 1, 2].map(|stem| submit(&replicas, stem, None).0), [2, 2, 0, 1]);
    assert_eq!(submit(&replicas, 3, Some(0)).0, 0);
}

#[tokio::test]
async fn scaling_loses_no_request() {
    let replicas = start(1);
    replicas.scale(3, PATIENCE).await.unwrap();
    let (index, events) = submit(&replicas, 1, Some(2));
    assert_eq!((index, replicas.count()), (2, 3));
    assert!(matches!(replicas.scale(1, Duration::from_millis(1)).await, Err(NotScaled::Undrained(_))));
    assert_eq!(replicas.count(), 3);

    let meanwhile = async {
        assert!(replicas.is_scaling());
        let (index, newer) = submit(&replicas, 1, None);
        (index, count_tokens(newer).await, count_tokens(events).await)
    };
    let (scaled, served) = tokio::join!(biased; replicas.scale(1, PATIENCE), meanwhile);
    assert!(scaled.is_ok() && replicas.is_alive() && !replicas.is_scaling());
    assert_eq!((served, replicas.count()), ((0, 20, 20), 1));
}

#[tokio::test]
async fn a_refused_scaling_changes_nothing() {
    let replicas = start(2);
    let refusal = async |count| replicas.scale(count, PATIENCE).await.unwrap_err().to_string();
    assert!(refusal(0).await.contains("1 to 4") && refusal(4).await.contains("no memory"));
    replicas.control(Control::Pause { mode: PauseMode::Keep, clear_cache: true }).await.unwrap().unwrap();
    assert!(refusal(3).await.contains("paused"));
    replicas.control(Control::Resume).await.unwrap().unwrap();
    assert_eq!((replicas.count(), count_tokens(submit(&replicas, 1, Some(1)).1).await), (2, 20));
}
