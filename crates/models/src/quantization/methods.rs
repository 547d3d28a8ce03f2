//! Each `quant_method`'s settings, as rules for layers.

use anyhow::{Context, Result, bail, ensure};
use sconce_ops::{Format, IntFormat, SCALE_BLOCK};
use serde_json::{Value, json};

use super::{Packing, Scheme, Setting, Target, is_blank};
use crate::loader::HEAD;

fn exactly(name: &str) -> Target {
    Target::Name(name.into())
}

fn names(list: &Value) -> impl Iterator<Item = &str> {
    list.as_array().into_iter().flatten().filter_map(Value::as_str)
}

fn entries(object: &Value) -> impl Iterator<Item = (&String, &Value)> {
    object.as_object().into_iter().flatten()
}

/// A layer's `own` value, or else the general one.
fn inherited<'a>([own, general]: [&'a Value; 2], key: &str) -> &'a Value {
    if own[key].is_null() { &general[key] } else { &own[key] }
}

fn blocks(size: &Value) -> Result<Format> {
    ensure!(*size == json!([SCALE_BLOCK, SCALE_BLOCK]), "FP8 in blocks of {size} is not supported");
    Ok(Format::Fp8Blocks)
}

/// A `group_size` of -1 is the whole row.
fn integers(bits: &Value, group_size: &Value, symmetric: bool) -> Result<Format> {
    ensure!(*bits == 4 || *bits == 8, "integers of {bits} bits are not supported");
    let size = group_size.as_u64().map(|size| size as usize);
    ensure!(
        *group_size == -1
            || size.is_some_and(
                |size| size.is_power_of_two() && (IntFormat::MIN_GROUP..=1 << 20).contains(&size)
            ),
        "a group_size of {group_size} is not supported: it has to be -1, or a power of two from {} up",
        IntFormat::MIN_GROUP
    );
    Ok(Format::Int(IntFormat { bits: if *bits == 4 { 4 } else { 8 }, group_size: size, symmetric }))
}

/// Reads the keys that GPTQ and AutoRound share. `settings` has a layer's own, and the general ones.
fn packed(settings: [&Value; 2], packing: Packing) -> Result<Setting> {
    let key = |key| inherited(settings, key);
    ensure!(
        packing != Packing::Awq || *key("bits") == 4,
        "AWQ's packing of {} bits is not supported",
        key("bits")
    );
    let format = integers(key("bits"), key("group_size"), *key("sym") != false)?;
    let is_reordered = *key("desc_act") == true && *key("static_groups") != true && *key("group_size") != -1;
    Ok(Setting { packing, is_reordered, ..Setting::new(format, false) })
}

/// The format of the weights in one of compressed-tensors' `config_groups`.
fn compressed_format(group: &Value, settings: &Value) -> Result<Format> {
    let weights = &group["weights"];
    let kind = weights["type"].as_str().unwrap_or("int");
    let strategy = weights["strategy"].as_str().unwrap_or("tensor");
    // Such an export is laid out for Marlin's sparse kernel.
    let is_marlin = inherited([group, settings], "format") == "marlin-24";
    match (kind, weights["num_bits"].as_u64(), strategy) {
        ("float", Some(8), "tensor" | "channel") => Ok(Format::Fp8Rows),
        ("float", Some(8), "block") => blocks(&weights["block_structure"]),
        ("float", Some(4), _) if weights["group_size"] == 16 => Ok(Format::Nvfp4),
        ("int", Some(4 | 8), "group" | "channel" | "tensor") if !is_marlin => {
            let group_size = if strategy == "group" { &weights["group_size"] } else { &json!(-1) };
            integers(&weights["num_bits"], group_size, weights["symmetric"] != false)
        }
        (_, bits, _) => {
            let name =
                group["format"].as_str().or(settings["format"].as_str()).unwrap_or("compressed-tensors");
            bail!("{name}, with {}-bit {kind} weights by {strategy}, is not supported", bits.unwrap_or(8))
        }
    }
}

impl Scheme {
    pub(super) fn read_method(&mut self, settings: &Value) -> Result<()> {
        match settings["quant_method"].as_str().map(str::to_lowercase).as_deref() {
            Some("fp8") => self.read_fp8(settings),
            Some("compressed-tensors") => self.read_compressed_tensors(settings),
            Some("mxfp4") => {
                self.add([Target::Pattern(r"\.experts\.".into())], Some(Setting::new(Format::Nvfp4, false)))
            }
            Some("awq") => self.read_awq(settings),
            Some("gptq") => self.read_gptq(settings),
            Some("auto-round" | "intel/auto-round") => self.read_auto_round(settings),
            Some(method) if method.starts_with("modelopt") => self.read_modelopt(settings),
            None if settings["quant_algo"].is_string() => self.read_modelopt(settings),
            method => bail!("{} is not supported", method.unwrap_or("an unnamed method")),
        }
    }

    fn read_awq(&mut self, settings: &Value) -> Result<()> {
        let version = settings["version"].as_str().or(settings["format"].as_str()).unwrap_or("gemm");
        ensure!(version.eq_ignore_ascii_case("gemm"), "AWQ's version {version} is not supported");
        let own = json!({ "bits": settings["w_bit"], "group_size": settings["q_group_size"], "sym": settings["zero_point"] == false });
        self.integers = Some(packed([&own, settings], Packing::Awq)?);
        let kept =
            names(&settings["modules_to_not_convert"]).map(|part| Target::Pattern(regex::escape(part)));
        self.add(kept.chain([exactly(HEAD)]), None)?;
        self.add([Target::ALL], self.integers)
    }

    fn read_gptq(&mut self, settings: &Value) -> Result<()> {
        let layout = settings["checkpoint_format"].as_str().or(settings["format"].as_str());
        let packing =
            match layout.unwrap_or(if settings["is_marlin_format"] == true { "marlin" } else { "gptq" }) {
                "gptq" => Packing::Gptq { zeros_less: 1 },
                "gptq_v2" => Packing::Gptq { zeros_less: 0 },
                other => bail!("GPTQ's checkpoint_format {other} is not supported"),
            };
        self.integers = Some(packed([settings; 2], packing)?);
        self.add((settings["lm_head"] != true).then(|| exactly(HEAD)), None)?;
        for (pattern, own) in entries(&settings["dynamic"]) {
            let (pattern, setting) = match pattern.strip_prefix("-:") {
                Some(pattern) => (pattern, None),
                None => (pattern.trim_start_matches("+:"), Some(packed([own, settings], packing)?)),
            };
            self.add([Target::Pattern(format!("^(?:{pattern})"))], setting)?;
        }
        self.add([Target::ALL], self.integers)
    }

    fn read_auto_round(&mut self, settings: &Value) -> Result<()> {
        let packing = match settings["packing_format"].as_str().unwrap_or("auto_round:auto_gptq") {
            "auto_round:auto_gptq" => Packing::Gptq { zeros_less: 1 },
            "auto_round" | "auto_round:gptqmodel" => Packing::Gptq { zeros_less: 0 },
            "auto_round:auto_awq" => Packing::Awq,
            other => bail!("AutoRound's packing_format {other} is not supported"),
        };
        let setting = |own: &Value| match inherited([own, settings], "data_type").as_str() {
            _ if inherited([own, settings], "bits").as_u64() >= Some(16) => Ok(None),
            Some(kind) if !kind.starts_with("int") => bail!("AutoRound's data_type {kind} is not supported"),
            _ => packed([own, settings], packing).map(Some),
        };
        self.integers = setting(settings)?;
        for (name, own) in entries(&settings["extra_config"]) {
            let is_pattern = name.contains(|char| r"*+?^$()[]{}|\".contains(char));
            self.add(
                [if is_pattern { Target::Pattern(name.clone()) } else { exactly(name) }],
                setting(own)?,
            )?;
        }
        self.add([exactly(HEAD)], None)?;
        let blocks = &settings["block_name_to_quantize"];
        let prefixes = names(blocks).chain(blocks.as_str().into_iter().flat_map(|all| all.split(',')));
        let prefixes = prefixes.map(|prefix| Target::Pattern(format!("^{}", regex::escape(prefix.trim()))));
        self.add(prefixes.chain(blocks.is_null().then_some(Target::ALL)), self.integers)
    }

    fn read_fp8(&mut self, settings: &Value) -> Result<()> {
        ensure!(
            settings["fmt"].as_str().is_none_or(|name| name == "e4m3"),
            "FP8 as {} is not supported",
            settings["fmt"]
        );
        let format = match &settings["weight_block_size"] {
            Value::Null => Format::Fp8Rows,
            size => blocks(size)?,
        };
        let kept = names(&settings["ignored_layers"]).chain(names(&settings["modules_to_not_convert"]));
        self.add(kept.chain([HEAD]).map(exactly), None)?;
        self.add([Target::ALL], Some(Setting::new(format, true)))
    }

    fn read_compressed_tensors(&mut self, settings: &Value) -> Result<()> {
        for key in ["transform_config", "sparsity_config"] {
            ensure!(
                is_blank(&settings[key]) || settings[key]["format"] == "dense",
                "a {key} is not supported"
            );
        }
        let pattern = |entry: &str| {
            entry
                .strip_prefix("re:")
                .map_or_else(|| exactly(entry), |regex| Target::Pattern(format!("^(?:{regex})")))
        };
        self.add(names(&settings["ignore"]).map(pattern), None)?;
        // The setting of the first group that targets all of the class `Linear`.
        let mut by_class = None;
        for (_, group) in entries(&settings["config_groups"]) {
            let weights = &group["weights"];
            if weights.is_null() {
                continue;
            }
            let format = compressed_format(group, settings)?;
            let order = &weights["actorder"];
            let is_reordered =
                weights["strategy"] == "group" && (order == "group" || order == "dynamic" || *order == true);
            let setting =
                Some(Setting { is_reordered, ..Setting::new(format, !group["input_activations"].is_null()) });
            self.integers = self.integers.or(setting.filter(|_| matches!(format, Format::Int(_))));
            self.add(names(&group["targets"]).map(pattern), setting)?;
            by_class =
                by_class.or(setting.filter(|_| names(&group["targets"]).any(|target| target == "Linear")));
        }
        self.add([Target::ALL], by_class)
    }

    fn read_modelopt(&mut self, settings: &Value) -> Result<()> {
        let setting = |settings: &Value| {
            let (format, quantizes_activations) =
                match settings["quant_algo"].as_str().unwrap_or("(none)").to_uppercase().as_str() {
                    "FP8" | "FP8_PER_CHANNEL_PER_TOKEN" => (Format::Fp8Rows, true),
                    "W8A16_FP8" => (Format::Fp8Rows, false),
                    "FP8_PB_WO" => (Format::Fp8Blocks, false),
                    "NVFP4" => (Format::Nvfp4, true),
                    "W4A16_NVFP4" => (Format::Nvfp4, false),
                    other => bail!("ModelOpt's {other} is not supported"),
                };
            Ok(Some(Setting::new(format, quantizes_activations)))
        };
        let kept = names(&settings["exclude_modules"]).chain(names(&settings["ignore"]));
        self.add(kept.map(|glob| Target::Pattern(regex::escape(glob).replace(r"\*", ".*") + "$")), None)?;
        if settings["quant_algo"] != "MIXED_PRECISION" {
            return self.add([Target::ALL], setting(settings)?);
        }
        let layers =
            settings["quantized_layers"].as_object().context("MIXED_PRECISION has no quantized_layers")?;
        layers.iter().try_for_each(|(module, own)| self.add([exactly(module)], setting(own)?))
    }
}
