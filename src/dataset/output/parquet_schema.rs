//! The Parquet schema of the output, made so that other readers see the input's types.

use std::sync::Arc;

use arrow_schema::{DataType, Field, IntervalUnit, Schema, TimeUnit};
use parquet::arrow::ArrowSchemaConverter;
use parquet::basic::{ConvertedType, LogicalType};
use parquet::errors::Result as ParquetResult;
use parquet::schema::types::{Type, TypePtr};

use crate::dataset::schema::{is_ordered, map_leaves};
use crate::error::{Error, Result};
use crate::frame::types::{child_fields, contains};

/// The field in a type that Parquet has an annotation for. The `parquet` crate would write these as
/// bare integers, which only it reads back as times.
pub(super) fn storable(field: &Field) -> Field {
    fn stored(data_type: &DataType) -> DataType {
        match data_type {
            DataType::Date64 => DataType::Date32,
            DataType::Time32(TimeUnit::Second) => DataType::Time32(TimeUnit::Millisecond),
            DataType::Timestamp(TimeUnit::Second, zone) => {
                DataType::Timestamp(TimeUnit::Millisecond, zone.clone())
            }
            DataType::Dictionary(key, values) => {
                DataType::Dictionary(key.clone(), Box::new(stored(values)))
            }
            other => other.clone(),
        }
    }
    map_leaves(field, &mut |leaf| stored(leaf.data_type()))
}

/// The Parquet type of one column. `model` is the column's type in an input file.
pub(super) fn column_type(field: &Field, model: Option<&TypePtr>) -> Result<TypePtr> {
    let cannot = |why: &dyn std::fmt::Display| {
        Error::Invalid(format!(
            "Parquet cannot hold column {:?} of type {} ({why}); use --format arrow",
            field.name(),
            field.data_type()
        ))
    };
    let lacks = |part: &DataType| match part {
        DataType::Interval(IntervalUnit::MonthDayNano)
        | DataType::Union(..)
        | DataType::RunEndEncoded(..) => true,
        DataType::Dictionary(_, values) => {
            values.is_nested() || matches!(**values, DataType::Dictionary(..))
        }
        DataType::FixedSizeBinary(0) => true,
        _ => false,
    };
    if contains(field.data_type(), &lacks) {
        return Err(cannot(&"it has no such type"));
    }
    if contains(field.data_type(), &|part| child_fields(part).iter().any(|child| is_ordered(child)))
    {
        return Err(cannot(&"a nested dictionary would lose its order"));
    }
    let converted = ArrowSchemaConverter::new()
        .convert(&Schema::new(vec![storable(field)]))
        .map_err(|cause| cannot(&cause))?;
    let converted = &converted.root_schema().get_fields()[0];
    model
        .map_or(Ok(converted.clone()), |model| annotate(converted, model))
        .map_err(|cause| cannot(&cause))
}

/// Copies from `model` the annotations that do not survive the way through Arrow.
fn annotate(node: &TypePtr, model: &TypePtr) -> ParquetResult<TypePtr> {
    use LogicalType::{Bson, Enum, Geography, Geometry, Time, Variant};
    let (info, theirs) = (node.get_basic_info(), model.get_basic_info());
    let lost = matches!(
        theirs.logical_type_ref(),
        Some(Enum | Bson | Geometry(_) | Geography(_) | Variant(_) | Time(_))
    ) || matches!(
        theirs.converted_type(),
        ConvertedType::INTERVAL | ConvertedType::ENUM | ConvertedType::BSON
    );
    let annotated = if lost { theirs } else { info };
    let (logical, id) = (annotated.logical_type_ref().cloned(), info.has_id().then(|| info.id()));
    Ok(Arc::new(match (&**node, &**model) {
        (Type::GroupType { fields, .. }, Type::GroupType { fields: models, .. })
            if fields.len() == models.len() =>
        {
            let fields = fields
                .iter()
                .zip(models)
                .map(|(field, model)| annotate(field, model))
                .collect::<ParquetResult<_>>()?;
            let group = Type::group_type_builder(info.name())
                .with_repetition(info.repetition())
                .with_fields(fields);
            group
                .with_logical_type(logical)
                .with_converted_type(annotated.converted_type())
                .with_id(id)
                .build()?
        }
        (&Type::PrimitiveType { physical_type, type_length, .. }, Type::PrimitiveType { .. })
            if lost && physical_type == model.get_physical_type() =>
        {
            let leaf = Type::primitive_type_builder(info.name(), physical_type)
                .with_repetition(info.repetition())
                .with_length(type_length);
            leaf.with_logical_type(logical)
                .with_converted_type(annotated.converted_type())
                .with_id(id)
                .build()?
        }
        _ => return Ok(node.clone()),
    }))
}
