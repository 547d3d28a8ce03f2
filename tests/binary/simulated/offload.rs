//! Copies of the KV cache to pinned memory and back, which the simulator makes as late as it may.

use serde_json::json;

use super::Traced;
use crate::harness::*;
use crate::offload::{OFFLOADING, converse};

#[test]
fn with_a_quarter_of_the_working_set_on_the_card_under_2_percent_is_computed_again() {
    let one_head = json!({ "linear_num_key_heads": 1, "linear_num_value_heads": 1, "num_hidden_layers": 2, "num_attention_heads": 2 });
    // A conversation has 19 pages, and a hybrid model's state takes 5 blocks more.
    for (folder, blocks) in [(checkpoint(), 38), (checkpoint_with("Qwen3_5", one_head), 48)] {
        let flags = "--device cuda --max-num-seqs 1 --max-model-len 320 --num-gpu-blocks-override";
        let expected = converse(&Server::start(&mut command(folder.path(), &format!("{flags} 1000"))), 257).0;
        let mut traced =
            Traced::start(&mut command(folder.path(), &format!("{flags} {blocks} {OFFLOADING}")));
        traced.calls();
        let (replies, recomputed) = converse(&traced.server, 257);
        assert!(replies == expected && recomputed < 0.02, "{recomputed}");
        let ([all, restored], calls) = (
            ["", "\"host\""]
                .map(|tier| traced.server.metric("vllm:prompt_tokens_cached_by_source_total", tier)),
            traced.calls(),
        );
        assert!(restored > 0.95 * all, "{restored} of {all}");
        // A few copies for each request, and none that the host waits for.
        assert!(calls.with("copy_blocks").len() <= 3 * replies.len(), "{:?}", calls.with("copy_blocks"));
        assert_eq!([calls.with("Alloc"), calls.with("cuStreamSynchronize")], [[""; 0]; 2]);
    }
}
